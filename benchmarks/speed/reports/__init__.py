"""What the speed benchmark makes of its saved turns: speeds, tables and a chart."""
