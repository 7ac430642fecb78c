"""One module a command, apart from its command line. Each joins the stages and returns a document; none prints."""
