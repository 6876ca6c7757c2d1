"""The commands that make one trained model of another: --add and --export."""
