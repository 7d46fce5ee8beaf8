from metajax.apps.cli import main

main(prog_name="metajax")
