"""What is asked of merged states beyond the metrics: intervals, thresholds, findings and comparisons."""
