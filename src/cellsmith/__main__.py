from cellsmith.cli import main

main()
