"""Paint, from text to a layout: syntax, evaluate, regions and rules, colors, layout, lint."""
