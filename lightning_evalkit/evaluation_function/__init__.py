"""`evaluate`: brings predictions and labels as people have them to the form that the pipeline takes."""
