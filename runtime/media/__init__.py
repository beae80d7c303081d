"""Reading images and video, and working through many of them."""
