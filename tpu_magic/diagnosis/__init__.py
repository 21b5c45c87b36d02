"""The known failures, and how to recognise them. Pure."""
