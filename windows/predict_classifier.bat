@echo off
rem Classify pictures. Drop them on this file, or see --help.
"%~dp0launcher\launch.bat" predict_classifier %*
