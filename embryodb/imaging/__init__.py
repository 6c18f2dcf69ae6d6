"""Images in an atlas: importing and opening them, nuclei from masks, and resampling onto a target."""
