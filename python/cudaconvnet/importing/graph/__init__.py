"""The graph importer. A reader calls its operators in the model's order, and `assembly` makes the cfg.

Every operator adds its layers at once. One that sees a whole pattern, such as x * sigmoid(x), adds the layer
that stands for it, and the pieces are dropped at the end because nothing uses them.
"""
