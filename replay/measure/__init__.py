"""What a run measured: statistics, profile and capacity."""
