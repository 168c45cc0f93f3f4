"""What the user sees. All text is printed as text: never as markup, and never with control characters."""
