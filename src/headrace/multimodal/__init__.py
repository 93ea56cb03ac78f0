"""From a caller's image to the pictures that a vision tower reads. Only a server of an image model imports this."""
