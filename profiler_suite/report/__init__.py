"""Results in, text out. `content` decides what a report says; the renderers only lay it out."""
