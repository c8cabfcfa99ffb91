"""Images to classify: distorted MNIST, generated digits, and folders of the user's own."""
