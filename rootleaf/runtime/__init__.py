"""The machine: its devices, other hosts, memory and signals."""
