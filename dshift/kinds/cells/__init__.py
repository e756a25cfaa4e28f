"""Single cells: AnnData files, genes, and types that the source lacks."""
