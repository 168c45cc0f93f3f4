"""`zlaunch sample`: loads a result with the stock loaders, and generates text or an image from it."""
