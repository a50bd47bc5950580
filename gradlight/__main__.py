from gradlight.cli.main import main

main()
