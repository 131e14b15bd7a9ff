from qcompile._cli import main

main(prog_name="qcompile")
