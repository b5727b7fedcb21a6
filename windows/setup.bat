@echo off
rem Install everything. "setup.bat --download" prepares for a machine with no network.
"%~dp0launcher\launch.bat" setup %*
