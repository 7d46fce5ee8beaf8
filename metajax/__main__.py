from metajax.cli import main

main(prog_name="metajax")
