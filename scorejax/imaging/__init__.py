"""Everything that is specific to images: `restore`, the image prior, and image files."""
