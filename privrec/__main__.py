from privrec.cli.main import main

main()
