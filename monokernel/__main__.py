from monokernel.cli.main import main

main(prog_name="monokernel")
