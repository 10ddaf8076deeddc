"""A report's figures as PNG files, drawn with Pillow: matplotlib would cost more than the evaluation."""
