"""A user's own files: folders of pictures, and tables."""
