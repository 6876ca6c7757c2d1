"""The commands for a trained model: --add, --predict and --export."""
