from rdmacm_core.cli import main

main()
