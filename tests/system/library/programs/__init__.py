"""Programs that use the library as a service would. Tests run them in processes of their own."""
