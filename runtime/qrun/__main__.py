from qrun._cli import main

main()
