"""The steps of `decoding`: bit depths, colour profiles, DICOM, and resizing."""
