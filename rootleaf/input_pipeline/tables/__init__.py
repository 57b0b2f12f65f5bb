"""Reading the tables that people type and that tools export."""
