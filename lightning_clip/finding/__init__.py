"""What nobody has labelled: hidden groups, their names, and the labels worth adding or checking."""
