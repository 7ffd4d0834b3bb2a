"""The machine: its kind of device, its devices, its hosts and its memory."""
