"""What a training job needs beside its model."""
