"""Rows of text and chats: their layouts, chat templates, tokens and the token cache."""
