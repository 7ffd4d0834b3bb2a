"""The machine: its kind of device, its devices, its hosts, its memory, and Ctrl-C."""
