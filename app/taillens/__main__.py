from taillens.cli import main

main()
