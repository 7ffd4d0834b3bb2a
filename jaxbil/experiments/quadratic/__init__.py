"""`jaxbil quadratic`: a language model's MLPs fitted as quadratic forms, and how exact each fit is."""
