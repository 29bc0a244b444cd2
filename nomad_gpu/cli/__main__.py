from nomad_gpu.cli.main import main

main(prog_name="nomad-gpu")
