from tensoryard.cli import main

main(prog_name="tensoryard")
