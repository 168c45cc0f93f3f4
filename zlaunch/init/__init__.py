"""`zlaunch init`: writes a first spec, new or converted from another tool's config. Nothing here imports torch."""
