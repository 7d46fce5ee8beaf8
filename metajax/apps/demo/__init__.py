"""A local page on which one draws a few classes and a query, and watches a trained learner tell them apart."""

from metajax.apps.demo.server import serve

__all__ = ["serve"]
