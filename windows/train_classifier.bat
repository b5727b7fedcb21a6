@echo off
rem Train a classifier. Drop a folder of class folders on this file, or see --help.
"%~dp0launcher\launch.bat" train_classifier %*
