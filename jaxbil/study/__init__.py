"""What every kind of run shares: its config, its steps, its claims, and opening it afterwards."""
