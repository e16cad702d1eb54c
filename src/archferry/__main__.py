from archferry.cli.main import main

main()
