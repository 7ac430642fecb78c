"""One module a job. Each joins the stages and returns a document; none prints."""
