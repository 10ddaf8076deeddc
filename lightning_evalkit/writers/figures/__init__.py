"""A report's figures as PNG files. Pillow draws them, because matplotlib would take longer than the evaluation."""
