"""One picture on its way from pixels to scored boxes."""
