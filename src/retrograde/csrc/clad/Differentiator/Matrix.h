// Where clad::jacobian puts the derivatives of an array: a row for each element.
#pragma once

#include <vector>

#include "ArrayRef.h"

namespace clad {

template <class Element>
class matrix {
public:
    matrix(std::size_t rows, std::size_t columns, Element value = {})
        : elements(rows * columns, value), height(rows), width(columns) {}

    std::size_t rows() const { return height; }
    std::size_t cols() const { return width; }
    array_ref<Element> operator[](std::size_t row) { return {elements.data() + row * width, width}; }
    Element& operator()(std::size_t row, std::size_t column) { return elements[row * width + column]; }

private:
    std::vector<Element> elements;
    std::size_t height, width;
};

}  // namespace clad
