@echo off
rem Train a detector. Drop a data folder on this file, or see --help.
"%~dp0launcher\launch.bat" train_ssd %*
