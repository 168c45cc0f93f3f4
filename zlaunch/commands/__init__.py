"""Each command as a plain function that joins the other packages."""
