name: embryodb
display_name: embryodb
contributions:
  commands:
    - id: embryodb.read
      title: Open an atlas
      python_name: embryodb.napari.reader:reader_for
    - id: embryodb.atlas
      title: Show, segment, track and register specimens
      python_name: embryodb.napari.atlas_panel:AtlasPanel
    - id: embryodb.train
      title: Train a segmentation model
      python_name: embryodb.napari.train_panel:TrainPanel
  readers:
    - command: embryodb.read
      filename_patterns: ["*.atlas", "*atlas.json"]
      accepts_directories: true
  widgets:
    - command: embryodb.atlas
      display_name: Atlas
    - command: embryodb.train
      display_name: Train
